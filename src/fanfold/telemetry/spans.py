"""A run's events as spans, in OpenTelemetry's GenAI conventions. They hold no prompt and no output."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from opentelemetry.context import Context, get_current
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context

from fanfold.core import events as ev
from fanfold.core.secrets import Redactor
from fanfold.core.text import one_line
from fanfold.core.values import Usage
from fanfold.models import is_native

_Attributes = Mapping[str, str | int | float | None]
_PROVIDERS = {"google": "gcp.gen_ai"}


@dataclass(slots=True)
class _AgentSpan:
    span: Span
    since: float
    """When its phase began, or its latest check ended."""
    phase: str = "queued"
    model: _Attributes = field(default_factory=dict)
    reports_each_call: bool = False
    spend: dict[int, Usage] = field(default_factory=dict)
    call: ev.Called | None = None
    """The latest tool call. Its span waits until it is known whether the call was denied."""


class Spans:
    def __init__(self, tracer: Tracer, later: Callable[[Callable[[], None]], None]) -> None:
        self._tracer = tracer
        self._redact = Redactor()
        self._run = ""
        self._later = later
        self._outer = get_current()
        self._root: Span | None = None
        self._open: dict[str, _AgentSpan] = {}
        self._contexts: dict[str | None, Context] = {}
        """The parent context for each agent's spans, and under None that for the run's."""

    def note(self, event: ev.Event) -> None:
        match event:
            case ev.RunOpened():
                self._run = event.run
                attributes = {"gen_ai.operation.name": "invoke_workflow", "fanfold.run": event.run}
                self._root = self._start("invoke_workflow", self._outer, event.at, attributes)
                self._contexts[None] = set_span_in_context(self._root)
            case ev.Spawned() if self._root:
                self._spawned(event)
            case ev.RunClosed():
                self._closed(event)
            case _ if agent := self._open.get(getattr(event, "agent", "")):
                self._agent_event(agent, event)

    def abandon(self) -> None:
        """End what is still open, as when the base fails its check."""
        self._closed(ev.RunClosed("stopped"))

    def _spawned(self, event: ev.Spawned) -> None:
        name = one_line(self._redact(event.name))
        attributes = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.id": event.agent,
            "gen_ai.agent.name": name,
            "fanfold.run": self._run,
            "fanfold.duty": event.duty,
        }
        parent = self._contexts.get(event.parent, self._contexts[None])
        span = self._start(f"invoke_agent {name}", parent, event.at, attributes)
        self._open[event.agent] = _AgentSpan(span, event.at)
        self._contexts[event.agent] = set_span_in_context(span)

    def _agent_event(self, agent: _AgentSpan, event: ev.Event) -> None:
        match event:
            case ev.AttemptStarted():
                self._attempt_started(agent, event)
            case ev.Progressed():
                if event.phase != agent.phase:
                    agent.span.add_event(f"fanfold.{event.phase}", timestamp=_nanoseconds(event.at))
                agent.phase, agent.since = event.phase, event.at
            case ev.Spent():
                self._spent(agent, event)
            case ev.Called():
                self._tool(agent)
                agent.call = event
            case ev.Denied():
                if not (agent.call and agent.call.tool == event.tool):
                    self._tool(agent)
                    agent.call = ev.Called(event.agent, event.tool, "", at=event.at)
                self._tool(agent, "denied")
            case ev.Checked(result=result):
                command = one_line(self._redact(result.command))
                attributes: _Attributes = {
                    "fanfold.check.command": command,
                    "process.exit.code": result.exit_code,
                    "fanfold.check.passed": result.passed,
                    "fanfold.check.failed": result.failed,
                }
                span = self._start("check", self._contexts[event.agent], agent.since, attributes)
                self._end(span, event.at, "check_failed" if result.exit_code else None)
                agent.since = event.at
            case ev.Excused():
                agent.span.add_event("fanfold.excused", timestamp=_nanoseconds(event.at))
            case ev.Ended():
                self._ended(event)

    def _attempt_started(self, agent: _AgentSpan, event: ev.AttemptStarted) -> None:
        provider, model = event.provider, event.model
        if event.reminder:
            agent.span.add_event("fanfold.reminded", {"why": event.reminder}, _nanoseconds(event.at))
        agent.reports_each_call = bool(model and is_native(model))
        agent.model = {
            "gen_ai.provider.name": provider and _PROVIDERS.get(provider, provider),
            "gen_ai.request.model": model.partition(":")[2] if model and is_native(model) else model,
        }
        attributes: _Attributes = {
            "fanfold.worker": event.worker,
            "fanfold.role": event.role,
            "fanfold.attempts": event.number,
        }
        agent.span.set_attributes(_without_none({**agent.model, **attributes}))

    def _spent(self, agent: _AgentSpan, event: ev.Spent) -> None:
        before, now = agent.spend.get(event.attempt, Usage()), event.usage
        agent.spend[event.attempt] = now
        if agent.reports_each_call:
            cost = None if now.cost_usd is None else now.cost_usd - (before.cost_usd or 0)
            call = Usage(
                now.input_tokens - before.input_tokens,
                now.output_tokens - before.output_tokens,
                cost,
                now.estimated,
            )
            attributes = {"gen_ai.operation.name": "chat", **agent.model, **_usage(call)}
            name = f"chat {agent.model['gen_ai.request.model']}"
            span = self._start(name, self._contexts[event.agent], event.at, attributes, SpanKind.CLIENT)
            self._end(span, event.at)

    def _tool(self, agent: _AgentSpan, error: str | None = None) -> None:
        if call := agent.call:
            attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": call.tool}
            span = self._start(f"execute_tool {call.tool}", self._contexts[call.agent], call.at, attributes)
            self._end(span, call.at, error)
        agent.call = None

    def _ended(self, event: ev.Ended) -> None:
        agent = self._open.pop(event.agent)
        self._tool(agent)
        attributes = {
            "fanfold.status": event.status,
            "fanfold.merge": event.merge,
            "fanfold.reused": event.reused,
        }
        usage = _usage(sum(agent.spend.values(), Usage())) if agent.spend else {}
        agent.span.set_attributes(_without_none({**attributes, **usage}))
        code = event.reason.code if event.reason else event.status
        self._end(agent.span, event.at, None if event.ok else code)

    def _closed(self, event: ev.RunClosed) -> None:
        for agent in list(self._open):
            self._ended(ev.Ended(agent, "stopped", at=event.at))
        if root := self._root:
            root.set_attribute("fanfold.status", event.status)
            code = event.reason.code if event.reason else event.status
            self._end(root, event.at, None if event.status == "done" else code)
        self._root = None

    def _start(
        self,
        name: str,
        parent: Context,
        at: float,
        attributes: _Attributes,
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> Span:
        return self._tracer.start_span(
            name, parent, kind, _without_none(attributes), start_time=_nanoseconds(at)
        )

    def _end(self, span: Span, at: float, error: str | None = None) -> None:
        """Only an error's code is recorded, since its message may quote an agent."""
        if error:
            span.set_attribute("error.type", error)
            span.set_status(StatusCode.ERROR)
        self._later(partial(span.end, _nanoseconds(at)))


def _usage(usage: Usage) -> _Attributes:
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "fanfold.cost_usd": usage.cost_usd,
        "fanfold.usage_estimated": usage.estimated or None,
    }


def _without_none(attributes: _Attributes) -> dict[str, str | int | float]:
    return {name: value for name, value in attributes.items() if value is not None}


def _nanoseconds(at: float) -> int:
    return int(at * 1e9)
