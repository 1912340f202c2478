"""The `claude` worker: Claude Code, headless."""

from fanfold.workers.claude.worker import ClaudeWorker

__all__ = ["ClaudeWorker"]
