"""The plugins that come with appkit."""
