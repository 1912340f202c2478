"""Records the results of pytest and unittest, in the format that `recorded.py` reads. For Python 3.5 and up.

It runs inside the user's tests, so it raises nothing, prints nothing, and binds early what tests may mock.
"""

import os
import sys
import time
import traceback
import zlib
from json import dumps
from os import close, getpid, write
from os import open as open_file

HERE = os.path.dirname(os.path.abspath(__file__))
KEEP_GOING = os.path.exists(os.path.join(HERE, "keep-going"))
FALLBACK = "-rpfE"
running = []


def quietly(function):
    def call(*arguments):
        try:
            return function(*arguments)
        except Exception:
            return None

    return call


class Session:
    """One run of a runner. While it lasts, the tests and what they start do not see the probes."""

    def __init__(self, runner, arguments):
        facts = [sys.executable, os.getcwd(), arguments, sorted(os.environ.items())]
        self.header = {
            "runner": runner,
            "what": zlib.crc32(ascii(facts).encode()),
            "retry": bool({"--lf", "--last-failed"} & set(arguments)),
            "label": os.environ.get("TOX_ENV_NAME", ""),
        }
        self.path, self.pid, self.hidden = None, getpid(), {}

    def begin(self, recording=True):
        running.append(self)
        if recording:
            self.path = os.path.join(HERE, "%020d-%d.jsonl" % (time.time() * 1e6, self.pid))
            self.write(self.header)

    @quietly
    def write(self, record):
        if self.path and getpid() == self.pid:
            # A test may close every descriptor, so none is kept.
            file = open_file(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
            try:
                write(file, dumps(record).encode() + b"\n")
            finally:
                close(file)

    def add(self, file, title, status, kind="test", name="", message="", frames=()):
        self.write([file, title, status, kind, name, message[:2000], list(frames)[-30:]])

    def hide(self, name, part, separator):
        before = os.environ.get(name, "")
        if part in before.split(separator):
            self.hidden.setdefault(name, before)
            rest = [each for each in before.split(separator) if each != part]
            os.environ[name] = separator.join(rest)
            if not rest:
                del os.environ[name]

    def hide_all(self):
        self.hide("PYTEST_ADDOPTS", FALLBACK, " ")
        self.hide("PYTHONPATH", HERE, os.pathsep)
        self.hide("NODE_OPTIONS", "--require=" + os.path.join(HERE, "node.cjs"), " ")

    def end(self):
        os.environ.update(self.hidden)
        if self in running:
            running.remove(self)


@quietly
def described(error):
    """An exception's message and frames. pytest wraps the errors of imports."""
    while type(error).__name__ in ("CollectError", "ConftestImportFailure") and error.__context__:
        error = error.__cause__ or error.__context__
    frames = [
        [frame.f_code.co_filename, frame.f_code.co_name]
        for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    if isinstance(error, SyntaxError) and error.filename:
        frames.append([error.filename, "<module>"])
    elif isinstance(error, ImportError) and error.path:
        frames.append([error.path, "<module>"])
    return ["".join(traceback.format_exception_only(type(error), error))[:2000], frames[-30:]]


def for_pytest(module):
    hook, get_config = module.hookimpl, module.get_config

    class Probe:
        def __init__(self, session):
            self.session, self.outcomes, self.stopped, self.root = session, {}, None, ""

        @hook(hookwrapper=True)
        def pytest_load_initial_conftests(self):
            raised = (yield).excinfo
            if raised and raised[0].__name__ == "ConftestImportFailure":
                self.session.begin()
                self.stop(str(getattr(raised[1], "path", "")), raised[1])
                self.session.write("end")
                self.session.end()

        def stop(self, file, error):
            self.session.add(file, "", "failed", "stop", "", *(described(error) or ()))

        @hook(tryfirst=True)
        def pytest_configure(self, config):
            self.root = str(getattr(config, "rootpath", None) or config.rootdir)
            if KEEP_GOING:
                vars(config.option).update(maxfail=0, continue_on_collection_errors=True, stepwise=False)

        @hook(tryfirst=True)
        def pytest_sessionstart(self, session):
            config = session.config
            is_worker = hasattr(config, "workerinput") or hasattr(config, "slaveinput")
            self.session.begin(not is_worker and not getattr(config.option, "collectonly", False))

        @hook(hookwrapper=True)
        def pytest_collection(self):
            self.session.hide_all()  # Not sooner, since xdist's workers need the probe.
            yield

        @hook(hookwrapper=True)
        def pytest_make_collect_report(self, collector):
            self.annotate((yield), collector, None)

        @hook(hookwrapper=True)
        def pytest_runtest_makereport(self, item, call):
            self.annotate((yield), item, call)

        @quietly
        def annotate(self, outcome, node, call):
            """xdist carries a report's plain attributes from its workers."""
            report = outcome.get_result()
            raised = getattr(call or getattr(report, "call", None), "excinfo", None)
            why = raised and report.failed and described(raised.value)
            report.fanfold = [str(getattr(node, "path", None) or node.fspath), why or None]

        def pytest_collectreport(self, report):
            if report.failed:
                self.record(report, "failed", "suite")
            elif report.skipped:
                self.record(report, "skipped", "test")

        def pytest_runtest_logreport(self, report):
            self.log(report)

        @quietly
        def log(self, report):
            # Subtests and the three phases are one result. An attempt that is run again counts for nothing.
            earlier = self.outcomes.get(report.nodeid)
            if report.outcome == "rerun" or report.when == "setup":
                earlier = self.outcomes[report.nodeid] = None
            is_part = report.when != "call" or hasattr(report, "context")
            if earlier == "failed" or report.outcome == "rerun" or (report.passed and is_part):
                return
            if report.skipped and hasattr(report, "context"):
                return
            self.outcomes[report.nodeid] = report.outcome
            self.record(report, report.outcome, "test")

        @quietly
        def record(self, report, status, kind):
            path, _, title = report.nodeid.partition("::")
            file, why = getattr(report, "fanfold", None) or (os.path.join(self.root, path), None)
            if status == "failed" and not why:
                why = [str(report.longrepr)[-2000:]]
            title = title.replace("::()", "")
            name = title.partition("[")[0].rpartition("::")[2]
            self.session.add(file, title, status, kind, name, *(why or ()))

        def pytest_keyboard_interrupt(self, excinfo):
            self.stopped = excinfo.value

        def pytest_sessionfinish(self, session, exitstatus):
            why = getattr(session, "shouldfail", None) or session.shouldstop or self.stopped
            if why:
                self.session.add("", "", "failed", "stop", "", str(why))
            if exitstatus != 3:  # An internal error.
                self.session.write("end")

    def get_probed_config(*arguments, **options):
        config = get_config(*arguments, **options)
        if not running:
            quietly(register)(config, [str(each) for each in (arguments and arguments[0]) or ()])
        return config

    def register(config, arguments):
        session = Session("pytest", arguments)
        config.pluginmanager.register(Probe(session), "fanfold")
        config.add_cleanup(session.end)
        session.hide("PYTEST_ADDOPTS", FALLBACK, " ")

    module.get_config = get_probed_config


def for_unittest(module):
    runner = module.TextTestRunner
    run, make_result = runner.run, runner._makeResult
    statuses = {
        "addSuccess": "passed",
        "addFailure": "failed",
        "addError": "failed",
        "addSubTest": "failed",
        "addSkip": "skipped",
        "addExpectedFailure": "skipped",
        "addUnexpectedSuccess": "failed",
    }

    def probed_run(self, test):
        if running:
            return run(self, test)
        session = Session("unittest", sys.argv[1:])
        session.runner, session.failed = self, set()
        session.begin()
        session.hide_all()
        if KEEP_GOING:
            self.failfast = False
        try:
            result = run(self, test)
        finally:
            session.end()
        if getattr(result, "shouldStop", False):
            session.add("", "", "failed", "stop", "", "unittest stopped at a failure")
        if hasattr(session, "has_result"):
            session.write("end")
        elif session.path:  # A subclass makes its own result, so only its output tells.
            quietly(os.remove)(session.path)
        return result

    def probed_result(self):
        result = make_result(self)
        if running and getattr(running[0], "runner", None) is self:
            running[0].has_result = True
            for method in statuses:
                quietly(follow)(running[0], result, method)
        return result

    def follow(session, result, method):
        original = getattr(result, method)

        def followed(test, *rest, **options):
            record(session, method, test, rest[-1] if rest else None)
            return original(test, *rest, **options)

        setattr(result, method, followed)

    @quietly
    def record(session, method, test, raised):
        if (method == "addSubTest" and not raised) or type(test).__name__ == "_SubTest":
            return
        title, kind, source = test.id(), "test", type(test).__module__
        name = title.rpartition(".")[2]
        if source == "unittest.loader":  # A module that could not be imported, or that skipped itself.
            title = source = test._testMethodName
            kind, name = "suite", ""
        elif source == "unittest.suite":  # Such as `setUpClass (module.Class)`.
            source = title.partition("(")[2].rstrip(")")
            source = source if source in sys.modules else source.rpartition(".")[0]
            kind, name = "suite", ""
        elif source == "doctest":
            source = test._dt_test.globs.get("__name__", "")
        if title in session.failed or (kind == "suite" and statuses[method] == "passed"):
            return
        kind = kind if statuses[method] == "failed" else "test"
        file = getattr(sys.modules.get(source), "__file__", None) or find(source)
        why = ()
        if statuses[method] == "failed":
            session.failed.add(title)
            why = described(raised[1]) if raised else ["Unexpected success"]
        if why and type(test).__module__ == "unittest.loader":
            why = from_text(str(raised[1]))
        if title.startswith("__main__."):
            title = os.path.splitext(os.path.basename(file))[0] + title[len("__main__") :]
        session.add(file, title, statuses[method], kind, name, *(why or ()))

    def find(source):
        paths = (os.path.abspath(os.path.join(top, *source.split("."))) + ".py" for top in sys.path)
        return next(filter(os.path.exists, paths), "")

    def from_text(text):
        import re

        frames = re.findall(r'File "(.+)", line \d+(?:, in (.+))?', text)
        return text.strip().splitlines()[-1], [[file, name or "<module>"] for file, name in frames]

    runner.run, runner._makeResult = probed_run, probed_result


def for_tox(module):
    """tox gives its commands only some variables, so this adds the probe to them."""
    import subprocess

    start = subprocess.Popen.__init__

    def start_probed(self, *arguments, **options):
        env = options.get("env")
        if env and "TOX_ENV_NAME" in env and HERE not in env.get("PYTHONPATH", ""):
            path = os.pathsep.join(filter(None, [HERE, env.get("PYTHONPATH")]))
            options["env"] = dict(env, PYTHONPATH=path, FANFOLD_PYTHONPATH=path)
        start(self, *arguments, **options)

    subprocess.Popen.__init__ = start_probed
