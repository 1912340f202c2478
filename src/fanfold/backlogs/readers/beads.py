from fanfold.backlogs.items import Backlog, Document


def read(document: Document) -> Backlog | None:
    return None
