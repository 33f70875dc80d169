"""Operations on finished reports, and the document that `doctor` writes."""
