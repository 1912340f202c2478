"""Python imports this at its start, from a check's PYTHONPATH. It waits for a test runner to be imported.

No option names a plugin, so a command that drops PYTHONPATH loses only the probe. Python 2 must parse this.
"""

import os
import sys

HERE = os.path.dirname(os.path.abspath(__file__))


class Watcher:
    """Calls a function of `fanfold_probe` with a module, once that has been imported."""

    def __init__(self):
        self.waiting = {"_pytest.config": "for_pytest", "unittest.runner": "for_unittest", "tox": "for_tox"}

    def find_module(self, name, path=None):
        return None

    def find_spec(self, name, path=None, target=None):
        function = self.waiting.pop(name, None)
        if not function:
            return None
        from importlib import machinery, util

        spec = util.find_spec(name)
        if not spec or type(spec.loader) is not machinery.SourceFileLoader:
            return spec
        execute = spec.loader.exec_module

        def execute_and_probe(module):
            del spec.loader.exec_module
            execute(module)
            try:
                own = util.spec_from_file_location("fanfold_probe", os.path.join(HERE, "fanfold_probe.py"))
                if own.name not in sys.modules:
                    probe = util.module_from_spec(own)
                    own.loader.exec_module(probe)
                    sys.modules[own.name] = probe
                getattr(sys.modules[own.name], function)(module)
            except Exception:
                pass

        spec.loader.exec_module = execute_and_probe
        return spec


def leave_the_path():
    # With nothing to extend, `PYTHONPATH=$PYTHONPATH:src` has an empty entry, which is the working folder.
    was_empty = os.environ.get("FANFOLD_PYTHONPATH") == HERE != os.environ.get("PYTHONPATH")
    sys.path[:] = [os.getcwd() if each == HERE else each for each in sys.path if each != HERE or was_empty]


leave_the_path()
sys.meta_path.insert(0, Watcher())
own_module = sys.modules.pop("sitecustomize")
try:
    import sitecustomize  # noqa: F401 (the one that this file hides)
except ImportError:
    sys.modules["sitecustomize"] = own_module
else:
    sys.modules["fanfold_sitecustomize"] = own_module  # Python 2 clears a module that nothing holds.
