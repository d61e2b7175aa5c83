"""The rules that find costs which an edit of the model would remove. `rules.py` lists them."""
