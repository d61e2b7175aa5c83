"""Warp-specialised kernels for sm_90, in Gluon: one warp loads through TMA while groups of four warps compute."""
