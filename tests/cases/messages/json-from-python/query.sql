SELECT id, arrow_typeof(x) AS type, isnan(x) AS is_nan, x < -1e308 AS is_lowest, list, text FROM "default".input ORDER BY id
