"""dbt's selector language: text is parsed into a tree, and the tree is evaluated on a graph."""

from sqlmesh_dag_generator.selection.evaluate import Selector, explain_selection, select_models

__all__ = ["Selector", "explain_selection", "select_models"]
