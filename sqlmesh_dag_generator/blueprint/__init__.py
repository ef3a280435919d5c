"""The DAG as plain data. Airflow, the command line and the manifest all read it from here."""
