"""Learn one CLIP prompt across sites, and adapt to what arrives at each. Tensors in, tensors out."""

METHODS = ("auto", "cote", "tpt", "none")
