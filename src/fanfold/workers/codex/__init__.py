"""The `codex` worker: Codex, headless, inside its own sandbox."""

from fanfold.workers.codex.worker import CodexWorker

__all__ = ["CodexWorker"]
