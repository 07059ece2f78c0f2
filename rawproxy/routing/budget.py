"""Limits retries and hedges to a share of ordinary requests, so that a vendor's trouble does not multiply its load."""

from dataclasses import dataclass


@dataclass(slots=True)
class Budget:
    share: float  # The fraction of an extra call that each request earns.
    left: float
    most: float  # The most extra calls that can be saved up in quiet times.

    def earn(self) -> None:
        self.left = min(self.left + self.share, self.most)

    def spend(self) -> bool:
        if self.left < 1:
            return False
        self.left -= 1
        return True

    def refund(self) -> None:
        self.left += 1


def retry_budget() -> Budget:
    return Budget(share=0.2, left=20, most=50)


def hedge_budget() -> Budget:
    return Budget(share=0.1, left=5, most=10)
