"""The prompts that a recipe is made from, and the unseen ones that judge it."""

from collections.abc import Sequence

from ovdebug.errors import OvdebugError

_FEWEST = 6

BUILT_IN = (
    "Why do leaves change colour in autumn?",
    "Write a Python function that reverses a string.",
    "Explain how a bicycle stays upright.",
    "What is 17 times 6? Show your working.",
    "Write a short poem about a lighthouse.",
    "Draft an email that asks a colleague to move a meeting.",
    "Who built the pyramids of Giza, and why?",
    "Give me three tips for sleeping better.",
    "A train covers 120 km in two hours. How fast does it go?",
    "Translate into French: the garden is full of flowers.",
    "What is the difference between a virus and a bacterium?",
    "Tell me a story about a fox who lost her way.",
    "How do I cook rice without a rice cooker?",
    "Write an SQL query that counts the orders of each customer.",
    "What caused the fall of the Roman Empire?",
    "Summarise: The council met on Monday, argued about parking for hours, and put off the vote until spring.",
    "What does inflation do to savings?",
    "Write a JavaScript function that finds the largest number in an array.",
    "Plan a weekend in Lisbon for two people.",
    "I failed my driving test today and feel awful.",
    "How can I keep a basil plant alive indoors?",
    "Correct the grammar: she don't like when it rain.",
    "What is a prime number? Name the first five.",
    "Compare renting a home with buying one.",
    "Describe the planet Jupiter to a child.",
    "How does a web browser load a page?",
    "Rewrite this more politely: send me the report now.",
    "Suggest names for a bakery by the sea.",
    "What are the rules of chess, in brief?",
    "Which rivers are the longest in Africa?",
    "Is this review positive or negative? The battery died after a week.",
    "Give a JSON object that describes a book.",
    "How do vaccines protect the body?",
    "Solve for x: 3x + 5 = 20.",
    "Write the opening of a detective novel.",
    "What does the command git rebase do?",
    "Why did the printing press matter?",
    "List what I need for a day of hiking.",
    "Is it ever right to tell a lie?",
    "Hello! What can you help me with?",
    "What makes jazz different from classical music?",
    "Write a product description for a steel water bottle.",
    "My laptop will not turn on. What should I try?",
    "How are earthquakes measured?",
    "What is a hash table good for?",
    "How should I prepare for a job interview?",
    "Anna is older than Ben, and Ben is older than Carl. Who is the youngest?",
    "What do bees do in winter?",
)


def split_prompts(prompts: Sequence[str] | None) -> tuple[list[str], list[str]]:
    """Return the prompts to learn from and, every third, those to measure on. None is in both."""
    given = BUILT_IN if prompts is None else [prompts] if isinstance(prompts, str) else prompts
    distinct = list(dict.fromkeys(prompt.strip() for prompt in given if prompt.strip()))
    if len(distinct) < _FEWEST:
        raise OvdebugError(
            f"A recipe needs at least {_FEWEST} different prompts, not {len(distinct)}, because every third is kept "
            "unseen to measure it. Give more, or none to use the built-in ones."
        )
    return [prompt for i, prompt in enumerate(distinct) if i % 3 != 2], distinct[2::3]
