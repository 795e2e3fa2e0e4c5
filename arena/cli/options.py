"""The options that several commands share."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from cyclopts import Parameter, Token

DEFAULT_OUT = "arena-out"  # The store's own constant is slow to import.


def _whole(_: Any, tokens: Sequence[Token]) -> int:
    return int(tokens[-1].value)  # cyclopts itself would round 1.5.


Int = Annotated[int, Parameter(converter=_whole)]
Repeated = Annotated[Sequence[str], Parameter(show_default=False, json_list=False)]
Several = Annotated[Repeated, Parameter(consume_multiple=1)]
Defenses = Annotated[Repeated, Parameter(alias="-d")]
Attacks = Annotated[Repeated, Parameter(alias="-a")]
Columns = Annotated[Several, Parameter(help="Only these columns, as in A,B.")]
Plugins = Annotated[Repeated, Parameter(help="A Python file of your own plugins; repeatable.")]
Out = Annotated[str, Parameter(help="The output folder.")]
Force = Annotated[bool, Parameter(help="Replace files that the arena did not write.")]
Records = Annotated[str | None, Parameter(help="A folder of boards other than ours.")]
Serial = Annotated[bool, Parameter(help="Run in this process, without Ray.")]
Track = Annotated[str | None, Parameter(help="One track, such as activations or classes.")]
Format = Literal["table", "json", "csv", "markdown", "latex", "html"]
