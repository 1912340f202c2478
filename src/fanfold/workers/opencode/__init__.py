"""The `opencode` worker: OpenCode, headless, with fanfold's plugin."""

from fanfold.workers.opencode.worker import OpenCodeWorker

__all__ = ["OpenCodeWorker"]
