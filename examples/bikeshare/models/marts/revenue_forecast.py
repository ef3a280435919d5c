from sqlmesh import model


@model(
    "marts.revenue_forecast",
    kind="FULL",
    description="Tomorrow's revenue per district: the median of the last seven days.",
    owner="finance",
    tags=["finance"],
    columns={"district": "text", "revenue_cents": "int"},
)
def execute(context, **kwargs):
    revenue = context.fetchdf(f"SELECT * FROM {context.resolve_table('marts.daily_revenue')}")
    last_week = revenue.sort_values("day").groupby("district").tail(7)
    return last_week.groupby("district", as_index=False)["revenue_cents"].median()
