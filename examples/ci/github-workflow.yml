# Copy this to .github/workflows/, and airflow-diff.sh to ci/. Your requirements.txt names
# airflow-provider-sqlmesh by its git URL, and your warehouse's driver.
name: What changes in Airflow
on: pull_request
permissions:
  contents: read
  pull-requests: write
jobs:
  diff:
    runs-on: ubuntu-latest
    env:
      SQLMESH__DISABLE_ANONYMIZED_ANALYTICS: "true"
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -r requirements.txt
      - run: sqlmesh-dag-gen -p dwh --validate-only
      - run: ci/airflow-diff.sh "$BASE" -p dwh > diff.md
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
      - if: ${{ !cancelled() && hashFiles('diff.md') != '' }}
        run: gh pr comment "$NUMBER" --body-file diff.md --edit-last --create-if-none
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.number }}
