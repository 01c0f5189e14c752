"""Threads in PostgreSQL, and the ledger that lets several instances serve them."""

from appkit.stores.postgres.store import PostgresThreadStore

__all__ = ["PostgresThreadStore"]
