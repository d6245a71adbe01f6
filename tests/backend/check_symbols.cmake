# The linker keeps one copy of each inline function. If OBJECT, compiled with the wider instructions of ISA, offers a
# function from outside its own namespace, that copy may end up running on a processor that lacks them.
execute_process(COMMAND ${NM} --defined-only --extern-only ${OBJECT} OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [TW] [^\n]+" functions "${listing}")
if(NOT functions)
  message(FATAL_ERROR "${OBJECT} defines no functions")
endif()
list(FILTER functions EXCLUDE REGEX "6nibble3cpu[0-9]+${ISA}")
if(functions)
  message(FATAL_ERROR "These are compiled for ${ISA} but may be shared with other code: ${functions}")
endif()
