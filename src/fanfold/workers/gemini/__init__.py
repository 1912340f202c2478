"""The `gemini` worker: Gemini CLI, headless."""

from fanfold.workers.gemini.worker import GeminiWorker

__all__ = ["GeminiWorker"]
