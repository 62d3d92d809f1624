"""Faults and modes that edit the wire format of Chat and the classic endpoints."""
