"""What the search for a recipe found."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class WeightCost:
    """One weight's estimated share of the KL at 4 bits, and the bytes that 8 bits add. `kept`: ours spends them."""

    name: str
    kl: float
    extra_bytes: int
    kept: bool = False


@dataclass(frozen=True, slots=True)
class Measurement:
    """One model on the unseen prompts. `bytes` is the size of its .bin file; the others are means over tokens."""

    name: str
    bytes: int
    kl: float
    top1_agreement: float
    kl_by_prompt: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Recipe:
    """The model as it was (`plain`), our choice of 8-bit weights and NNCF's, and the script of the best.

    `script` is None when the winner is "plain". `lead_is_clear` says whether the winner leads the runner-up by more
    than chance would give, over the prompts. `weights` has the costliest per byte first.
    """

    model: str
    reference: str
    budget_bytes: int
    ranking_prompts: int
    unseen_prompts: int
    unseen_tokens: int
    plain: Measurement
    ours: Measurement
    nncf: Measurement
    winner: str
    lead_is_clear: bool
    weights: tuple[WeightCost, ...]
    notes: tuple[str, ...]
    script: str | None = field(repr=False)
