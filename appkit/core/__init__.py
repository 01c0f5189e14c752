"""Data and protocols. Nothing here touches the network or the disk."""
