SELECT _id, n, gone, isnan("real") AS is_nan, exact, nested FROM app.c ORDER BY _id
