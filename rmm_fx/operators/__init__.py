"""What a compiled model runs besides sketches: an output head's loss, and its late logits."""
