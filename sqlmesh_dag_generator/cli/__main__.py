import sys

from sqlmesh_dag_generator.cli import main

sys.exit(main())
