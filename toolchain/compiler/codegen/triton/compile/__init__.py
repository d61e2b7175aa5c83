"""From Triton source to cubins, and from cubins to an object file."""
