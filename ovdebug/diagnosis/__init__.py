"""From wrong text to its cause: experiments on the model, and one file per question asked of them."""
