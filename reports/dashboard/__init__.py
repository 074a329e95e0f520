"""The dashboard: a single page (static/) that renders named JSON documents (documents.py).

server.py serves documents on request, export.py writes them to files, and report.py embeds one run's in the page.
"""
