"""Works out the column lineage of all this folder's deployed models, as several runs would."""

from pathlib import Path

from sqlmesh_dag_generator.engine.handlers import details
from sqlmesh_dag_generator.engine.perform import opened
from sqlmesh_dag_generator.protocol.messages import Project
from sqlmesh_dag_generator.protocol.requests import ReadDetails

if __name__ == "__main__":
    details.TRACING_SECONDS = 3600
    with opened(Project((str(Path.cwd()),))) as session:
        assert details.read_details(session, ReadDetails()).is_complete
