"""Will the hunt fit this machine? If not, say so before any long step."""

from ovbisect.hunt.subject import Subject
from ovbisect.model.calls import Calls


def check_room(subject: Subject, calls: Calls) -> None:
    pass
