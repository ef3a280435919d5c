"""Operators, the hook, the sensor and the timetable, and the builder that makes a DAG of them."""
