# Writes the files in this directory, of made-up people: Rscript write.R
label <- function(x, text) structure(x, label = text)
frequency <- c("Never", "Rarely", "Sometimes", "Often", "Always")
survey <- data.frame(id = 1:6)
survey$Q1 <- label(factor(frequency[c(1:5, NA)]), "How often do you cook at home?")
survey$Q2 <- structure(  # As haven::read_sav(user_na = TRUE) gives it.
  c(1, 2, 1, 2, 7, 1), label = "Do you have a pet?", labels = c(Yes = 1, No = 2), na_values = 7,
  class = c("haven_labelled_spss", "haven_labelled", "vctrs_vctr", "double")
)
survey$Q3 <- label(c(37.5, 20, NA, 40, 8, 12), "How many hours a week do you work?")
survey$Q4 <- label(c("Café", "Tea", "Café", NA, "Tea", "Tea"), "What is your favourite drink?")
class(survey) <- c("tbl_df", "tbl", "data.frame")
saveRDS(survey, "survey.rds")
note <- "not a data frame"
save(note, survey, file = "survey.rda")

types <- data.frame(
  id = c(7L, 8L, 9L), employed = c(TRUE, NA, FALSE), day = as.Date(c("2020-01-31", NA, "1950-06-01")),
  size = ordered(c("S", "L", "M"), c("S", "M", "L")), text = c('a "b" c', NA, "NA")
)
saveRDS(types, "types.rds", version = 2)
write.table(types, "types.txt")
save(survey, types, file = "two.rda")
