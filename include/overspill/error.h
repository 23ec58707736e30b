#pragma once

#include <stdexcept>

namespace overspill {

// Base of everything the library throws. Messages name the file or tensor, and the remedy.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The job does not fit the budgets, or the budgets do not fit the machine.
class BudgetError : public Error {
 public:
  using Error::Error;
};

// A disk is full, unwritable or failing.
class StorageError : public Error {
 public:
  using Error::Error;
};

// A file is damaged, or is not what it claims to be.
class FormatError : public Error {
 public:
  using Error::Error;
};

}  // namespace overspill
