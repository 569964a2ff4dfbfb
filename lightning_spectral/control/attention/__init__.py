"""``max_attention_logit``: scaling the attention heads whose logits could exceed it."""
