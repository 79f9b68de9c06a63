"""A Griffe extension with which the API reference shows a docstring's example as code.

Google's style allows the heading "Example:", but Griffe looks for `>>>` only under "Examples:".
"""

import re
from typing import Any

import griffe


class Doctests(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)
