from gradwire.limits import Limits
from gradwire.programs.runner import Entry, Runner


class _Interpreting(Runner):
    def entry(self, key, compiled=False):
        return Entry(key, self.limits, self.backend)


INTERPRETING = _Interpreting(Limits())
