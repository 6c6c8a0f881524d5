"""Firefunction's template takes the tools and the date as texts."""

import json
from datetime import datetime

from localspec.chat.formats.families.family import Family, Variables


def _more_variables(variables: Variables) -> Variables:
    functions = json.dumps(variables.get("tools", []), ensure_ascii=False, indent=2)
    # Without the time of day, which would defeat the prompt cache.
    return {"functions": functions, "datetime": datetime.now().strftime("%b %d %Y")}


FAMILY = Family(name="Firefunction", signs=["functools[", "datetime"], more_variables=_more_variables)
