"""What the gateway is doing, read on a timer or when asked, so that requests pay nothing for it."""
