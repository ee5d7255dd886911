"""Prints a query's rows as python-tds decodes them: a check of the simulator by another client.

Arguments: port, database, user, password, query, and the query's parameter.
"""

import sys

import pytds

port, database, user, password, query, parameter = sys.argv[1:]
with pytds.connect(
    "127.0.0.1", port=int(port), database=database, user=user, password=password, autocommit=True
) as connection:
    cursor = connection.cursor()
    cursor.execute(query, (int(parameter),))
    for row in cursor.fetchall():
        for value in row:
            print(value.hex() if isinstance(value, bytes) else value)
