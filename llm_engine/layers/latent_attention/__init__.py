"""Multi-head latent attention (MLA), as in DeepSeek V2 and V3."""
