"""What a site's card says beyond any model's. Reading it needs no torch."""

from pydantic import BaseModel


class SiteRecord(BaseModel, frozen=True, defer_build=True):
    """How far a site has come."""

    lineage: str
    round: int = 0

    def facts(self) -> list[tuple[str, str]]:
        """The lines that `info` shows."""
        return [("Round", str(self.round))]
