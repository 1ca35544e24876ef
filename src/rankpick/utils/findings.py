"""The diagnostic message type shared by CP and PLS results."""

from dataclasses import dataclass
from typing import Literal

type Severity = Literal["note", "caution", "unusable"]


@dataclass(frozen=True)
class Finding:
    """A diagnostic message about a result.

    Attributes
    ----------
    code : str
        Stable identifier of the kind of finding.
    message : str
        Plain text that states the fact with this run's values. It names no parameter, so a supplement can print it.
    advice : str
        Plain text with the recommended action, or "" if there is none.
    severity : {"note", "caution", "unusable"}
        Effect on the verdict: none, use with caution, or do not use.
    """

    code: str
    message: str
    advice: str = ""
    severity: Severity = "note"
