# Copy this to .github/workflows/, and airflow-diff.sh to ci/. Your requirements.txt names
# airflow-provider-sqlmesh by its git URL, and your warehouse's driver.
name: What changes in Airflow and in the data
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
      # This builds the pull request's models, so it needs the credentials that your config reads.
      - if: ${{ !cancelled() && !github.event.pull_request.head.repo.fork }}
        run: sqlmesh-dag-gen -p dwh --preview --format markdown > preview.md
        env:
          WAREHOUSE_PASSWORD: ${{ secrets.WAREHOUSE_PASSWORD }}
      - if: ${{ !cancelled() && hashFiles('diff.md', 'preview.md') != '' }}
        run: |
          (cat diff.md; echo; cat preview.md) 2>/dev/null | head -c 65000 > comment.md
          gh pr comment "$NUMBER" --body-file comment.md --edit-last --create-if-none
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.number }}
