"""A compression recipe's contest, as text."""

from ovdebug.recipe.results import Recipe
from ovdebug.report.tables import table
from ovdebug.text import byte_size, counted

_LABELS = {"plain": "the model as it is", "ours": "ovdebug's ranking", "nncf": "NNCF's data-aware choice"}
_WEIGHTS_SHOWN = 8


def recipe_text(recipe: Recipe) -> str:
    """Return the winner, the three measurements and the costliest weights."""
    plain, entries = recipe.plain, (recipe.plain, recipe.ours, recipe.nncf)
    best = next(one for one in entries if one.name == recipe.winner)
    headline = f"Winner: {_LABELS[best.name]}. " + (
        "Neither recipe improves on it within the budget."
        if best is plain
        else f"KL falls by {1 - best.kl / plain.kl:.0%} for {best.bytes / plain.bytes - 1:+.1%} bytes."
    )
    if not recipe.lead_is_clear:
        headline += "\nIts lead over the runner-up is within the spread between prompts."
    rows = [
        (
            _LABELS[one.name],
            byte_size(one.bytes),
            f"{one.bytes / plain.bytes - 1:+.1%}",
            f"{one.kl:.4f}",
            f"{one.top1_agreement:.1%}",
        )
        for one in entries
    ]
    measured = (
        f"Against transformers f32 on {counted(recipe.unseen_prompts, 'unseen prompt')} "
        f"({counted(recipe.unseen_tokens, 'token')}), with a budget of {byte_size(recipe.budget_bytes)}:\n"
        + table([("", "size", "growth", "mean KL", "same top token"), *rows], "<>>>>")
    )
    costs = [
        (cost.name, f"{cost.kl:.4f}", byte_size(cost.extra_bytes), "8" if cost.kept else "4")
        for cost in recipe.weights[:_WEIGHTS_SHOWN]
    ]
    ranked = (
        f"Costliest per byte, estimated on {recipe.ranking_prompts} other prompts. "
        f"The ranking gives 8 bits to {sum(cost.kept for cost in recipe.weights)} of {len(recipe.weights)}:\n"
        + table([("weight", "KL at 4 bits", "8 bits add", "bits"), *costs], "<>>>")
    )
    return "\n\n".join([headline, measured, ranked, *(f"note: {note}" for note in recipe.notes)])
