"""How each kind's requests are put to the reference, step by step."""
