"""What each request asks for, and what goes wrong with it. Client and vendor both derive that from its number."""

import functools
import random
from dataclasses import dataclass

KEY = "sk-soak-4f9c2b7e1d8a6035"
DOLLARS_IN, DOLLARS_OUT = 2, 10  # for a million tokens
UNITS_A_PIECE = 4  # A vendor bills each piece of text as this many tokens.

STEADY_CLIENTS = ["free", "free", "roomy", "roomy", "batch", "tight", "counted", "people"]
GUESTS = ["guest-1", "guest-2", "guest-3"]  # Reloads add and remove these.
USERS = ["ana", "李雷", "=SUM(A1)"]
ROUTES = ["fleet", "fleet", "hedged", "claude"]
APIS = ["chat", "chat", "messages", "responses", "gemini", "stream", "ticket", "embeddings"]
VENDOR_FAULTS = ["status", "reset", "cut", "error event", "slow", "refuses a field"]


@dataclass(frozen=True)
class Plan:
    number: int
    client: str
    user: str
    route: str
    api: str
    streamed: bool
    pieces: tuple[str, ...]
    padding: int
    faults: tuple[str | None, ...]  # of the vendor, by attempt; later attempts succeed
    fault_at: float  # how far into its answer a vendor fails
    leaves_at: float | None  # how far into the answer the client leaves, if it does; a ticket's comes back

    @property
    def prompt(self):
        return f"request-{self.number} {'x' * self.padding}"

    @property
    def text(self):
        return "".join(self.pieces)

    @property
    def visible_text(self):
        return self.text.replace(KEY, "[redacted]")

    @property
    def max_tokens(self):
        return UNITS_A_PIECE * len(self.pieces)

    @property
    def gives_up(self):
        return self.leaves_at is not None and self.api != "ticket"

    @property
    def vector(self):
        return [float(self.number % 10**6), 0.5]

    def fault(self, attempt):
        return self.faults[attempt] if attempt < len(self.faults) else None


@functools.lru_cache(maxsize=4096)
def plan_of(number):
    rng = random.Random(number)
    api = rng.choice(APIS)
    route = "embedder" if api == "embeddings" else rng.choice(ROUTES)
    pieces = [f"{number % 1000}.{index}{rng.choice(' ,字😀')}|" for index in range(rng.choice([1, 5, 20, 60]))]
    # A resumed request repeats what the client saw, so the key stays out of the route that resumes.
    if route != "fleet" and rng.random() < 0.3:
        pieces[-1] = KEY
    return Plan(
        number=number,
        client=rng.choice(STEADY_CLIENTS + GUESTS[:1] if rng.random() < 0.8 else GUESTS),
        user=rng.choice(USERS),
        route=route,
        api=api,
        streamed=api in ("stream", "ticket") or (api != "embeddings" and rng.random() < 0.8),
        pieces=tuple(pieces),
        padding=rng.choice([0, 0, 0, 2_000, 40_000]),
        faults=tuple(rng.choice(VENDOR_FAULTS) for _ in range(rng.choice([0, 0, 0, 0, 0, 1, 1, 2]))),
        fault_at=rng.random(),
        leaves_at=rng.random() if rng.random() < (0.7 if api == "ticket" else 0.12) else None,
    )
