"""The model and the options that the user asked for. models.toml fills in the rest."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from localspec.data.declarations import options_of
from localspec.data.options import LoadOptions
from localspec.data.request import Settings

if TYPE_CHECKING:
    from localspec.hub.model_settings import Configured


class Choice(NamedTuple):
    options: LoadOptions
    settings: Settings
    given: frozenset[str]  # the names among `options`

    def with_option(self, name: str, value: Any) -> "Choice":
        return self._replace(options=replace(self.options, **{name: value}), given=self.given | {name})

    def without(self, *names: str) -> "Choice":
        defaults = {name: options_of(LoadOptions)[name].default for name in names}
        return self._replace(options=replace(self.options, **defaults), given=self.given.difference(names))

    def configured(self) -> "Configured":
        from localspec.hub.model_settings import configured

        return configured(self.options, self.settings, self.given.__contains__)
