-- A quiet day may mean a dock that stopped reporting. Worth a look, and no reason to stop.
AUDIT (name enough_rides, blocking false);

SELECT * FROM @this_model WHERE rides < @at_least
