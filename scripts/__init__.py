"""Tools for working on the project: the demo, a local Airflow, the reference and benchmarks."""
