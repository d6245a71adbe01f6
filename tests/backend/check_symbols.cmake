# The linker keeps one copy of each inline function. If OBJECTS, compiled with the wider instructions of ISA, offer a
# function from outside their own namespace, that copy may end up running on a processor that lacks them.
execute_process(COMMAND ${NM} --defined-only --extern-only ${OBJECTS} OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [TW] [^\n]+" functions "${listing}")
if(NOT functions)
  message(FATAL_ERROR "${OBJECTS} define no functions")
endif()
list(FILTER functions EXCLUDE REGEX "6nibble3cpu[0-9]+${ISA}")
if(functions)
  message(FATAL_ERROR "These are compiled for ${ISA} but may be shared with other code: ${functions}")
endif()
