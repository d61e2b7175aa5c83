"""What a build stores besides code: the blocks of weights.bin, and for replaceable weights their preparation."""
