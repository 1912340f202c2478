"""The `acp:COMMAND` worker: any agent that speaks the Agent Client Protocol over stdio."""

from fanfold.workers.acp.worker import AcpWorker

__all__ = ["AcpWorker"]
