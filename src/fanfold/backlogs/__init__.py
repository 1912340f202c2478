"""Task lists in the formats in which people keep them: reading them, and marking what has been done."""

from fanfold.backlogs.items import Backlog, Document, Item, Reader, Tick

__all__ = ["Backlog", "Document", "Item", "Reader", "Tick"]
