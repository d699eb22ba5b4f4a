// The functions of libopenvino that are intercepted, as HOOK(kind, symbol). Those with a std::string have a symbol for
// each of libstdc++'s two ABIs: wheels up to 2025.4 use the old one. `c++filt` gives their signatures.

HOOK(ADD_EXTENSION, "_ZN2ov4Core13add_extensionERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE")
HOOK(ADD_EXTENSION, "_ZN2ov4Core13add_extensionERKSs")
HOOK(ADD_EXTENSION, "_ZN2ov4Core13add_extensionERKNSt10filesystem7__cxx114pathE")
HOOK(ADD_WIDE_EXTENSION, "_ZN2ov4Core13add_extensionERKNSt7__cxx1112basic_stringIwSt11char_traitsIwESaIwEEE")
HOOK(ADD_WIDE_EXTENSION, "_ZN2ov4Core13add_extensionERKSbIwSt11char_traitsIwESaIwEE")
HOOK(CANCEL, "_ZN2ov12InferRequest6cancelEv")
HOOK(COMPILE,
     "_ZN2ov4Core13compile_modelERKSt10shared_ptrIKNS_5ModelEERKSt3mapINSt7__cxx1112basic_stringIcSt11char_traitsIcE"
     "SaIcEEENS_3AnyESt4lessISD_ESaISt4pairIKSD_SE_EEE")
HOOK(COMPILE,
     "_ZN2ov4Core13compile_modelERKSt10shared_ptrIKNS_5ModelEERKSt3mapISsNS_3AnyESt4lessISsESaISt4pairIKSsS8_EEE")
HOOK(COMPILE_FILE,
     "_ZN2ov4Core13compile_modelERKNSt10filesystem7__cxx114pathERKSt3mapINSt7__cxx1112basic_stringIcSt11char_traitsI"
     "cESaIcEEENS_3AnyESt4lessISC_ESaISt4pairIKSC_SD_EEE")
HOOK(COMPILE_FILE,
     "_ZN2ov4Core13compile_modelERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEERKSt3mapIS6_NS_3AnyESt4lessIS"
     "6_ESaISt4pairIS7_SA_EEE")
HOOK(COMPILE_FILE, "_ZN2ov4Core13compile_modelERKSsRKSt3mapISsNS_3AnyESt4lessISsESaISt4pairIS1_S4_EEE")
HOOK(COMPILE_FILE_ON,
     "_ZN2ov4Core13compile_modelERKNSt10filesystem7__cxx114pathERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcE"
     "EERKSt3mapISB_NS_3AnyESt4lessISB_ESaISt4pairISC_SF_EEE")
HOOK(COMPILE_FILE_ON,
     "_ZN2ov4Core13compile_modelERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEES8_RKSt3mapIS6_NS_3AnyESt4les"
     "sIS6_ESaISt4pairIS7_SA_EEE")
HOOK(COMPILE_FILE_ON, "_ZN2ov4Core13compile_modelERKSsS2_RKSt3mapISsNS_3AnyESt4lessISsESaISt4pairIS1_S4_EEE")
HOOK(COMPILE_IN_CONTEXT,
     "_ZN2ov4Core13compile_modelERKSt10shared_ptrIKNS_5ModelEERKNS_13RemoteContextERKSt3mapINSt7__cxx1112basic_strin"
     "gIcSt11char_traitsIcESaIcEEENS_3AnyESt4lessISG_ESaISt4pairIKSG_SH_EEE")
HOOK(COMPILE_IN_CONTEXT,
     "_ZN2ov4Core13compile_modelERKSt10shared_ptrIKNS_5ModelEERKNS_13RemoteContextERKSt3mapISsNS_3AnyESt4lessISsESaI"
     "St4pairIKSsSB_EEE")
HOOK(COMPILE_ON,
     "_ZN2ov4Core13compile_modelERKSt10shared_ptrIKNS_5ModelEERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
     "RKSt3mapISC_NS_3AnyESt4lessISC_ESaISt4pairISD_SG_EEE")
HOOK(COMPILE_ON,
     "_ZN2ov4Core13compile_modelERKSt10shared_ptrIKNS_5ModelEERKSsRKSt3mapISsNS_3AnyESt4lessISsESaISt4pairIS7_SA_EEE")
HOOK(COMPILE_TEXT_ON,
     "_ZN2ov4Core13compile_modelERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEERKNS_6TensorES8_RKSt3mapIS6_N"
     "S_3AnyESt4lessIS6_ESaISt4pairIS7_SD_EEE")
HOOK(COMPILE_TEXT_ON,
     "_ZN2ov4Core13compile_modelERKSsRKNS_6TensorES2_RKSt3mapISsNS_3AnyESt4lessISsESaISt4pairIS1_S7_EEE")
HOOK(COMPILE_WIDE_FILE,
     "_ZN2ov4Core13compile_modelERKNSt7__cxx1112basic_stringIwSt11char_traitsIwESaIwEEERKSt3mapINS2_IcS3_IcESaIcEEENS"
     "_3AnyESt4lessISC_ESaISt4pairIKSC_SD_EEE")
HOOK(COMPILE_WIDE_FILE,
     "_ZN2ov4Core13compile_modelERKSbIwSt11char_traitsIwESaIwEERKSt3mapISsNS_3AnyESt4lessISsESaISt4pairIKSsS8_EEE")
HOOK(COMPILE_WIDE_FILE_ON,
     "_ZN2ov4Core13compile_modelERKNSt7__cxx1112basic_stringIwSt11char_traitsIwESaIwEEERKNS2_IcS3_IcESaIcEEERKSt3mapI"
     "SB_NS_3AnyESt4lessISB_ESaISt4pairISC_SF_EEE")
HOOK(COMPILE_WIDE_FILE_ON,
     "_ZN2ov4Core13compile_modelERKSbIwSt11char_traitsIwESaIwEERKSsRKSt3mapISsNS_3AnyESt4lessISsESaISt4pairIS7_SA_EEE")
HOOK(CREATE_REQUEST, "_ZN2ov13CompiledModel20create_infer_requestEv")
HOOK(GET_STATE, "_ZNK2ov13VariableState9get_stateEv")
HOOK(GET_TENSOR, "_ZN2ov12InferRequest10get_tensorERKNS_6OutputIKNS_4NodeEEE")
HOOK(GET_TENSOR, "_ZN2ov12InferRequest10get_tensorERKNS_6OutputINS_4NodeEEE")
HOOK(GET_TENSOR, "_ZN2ov12InferRequest10get_tensorERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE")
HOOK(GET_TENSOR, "_ZN2ov12InferRequest10get_tensorERKSs")
HOOK(GET_TENSOR, "_ZN2ov12InferRequest16get_input_tensorEm")
HOOK(GET_TENSOR, "_ZN2ov12InferRequest16get_input_tensorEv")
HOOK(IMPORT_MODEL,
     "_ZN2ov4Core12import_modelERKNS_6TensorERKNS_13RemoteContextERKSt3mapINSt7__cxx1112basic_stringIcSt11char_trait"
     "sIcESaIcEEENS_3AnyESt4lessISD_ESaISt4pairIKSD_SE_EEE")
HOOK(IMPORT_MODEL,
     "_ZN2ov4Core12import_modelERKNS_6TensorERKNS_13RemoteContextERKSt3mapISsNS_3AnyESt4lessISsESaISt4pairIKSsS8_EEE")
HOOK(IMPORT_MODEL,
     "_ZN2ov4Core12import_modelERKNS_6TensorERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEERKSt3mapIS9_NS_3A"
     "nyESt4lessIS9_ESaISt4pairISA_SD_EEE")
HOOK(IMPORT_MODEL, "_ZN2ov4Core12import_modelERKNS_6TensorERKSsRKSt3mapISsNS_3AnyESt4lessISsESaISt4pairIS4_S7_EEE")
HOOK(IMPORT_MODEL,
     "_ZN2ov4Core12import_modelERSiRKNS_13RemoteContextERKSt3mapINSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEE"
     "ENS_3AnyESt4lessISB_ESaISt4pairIKSB_SC_EEE")
HOOK(IMPORT_MODEL,
     "_ZN2ov4Core12import_modelERSiRKNS_13RemoteContextERKSt3mapISsNS_3AnyESt4lessISsESaISt4pairIKSsS6_EEE")
HOOK(IMPORT_MODEL,
     "_ZN2ov4Core12import_modelERSiRKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEERKSt3mapIS7_NS_3AnyESt4less"
     "IS7_ESaISt4pairIS8_SB_EEE")
HOOK(IMPORT_MODEL, "_ZN2ov4Core12import_modelERSiRKSsRKSt3mapISsNS_3AnyESt4lessISsESaISt4pairIS2_S5_EEE")
HOOK(INFER, "_ZN2ov12InferRequest5inferEv")
HOOK(NEW_CORE, "_ZN2ov4CoreC1ERKNSt10filesystem7__cxx114pathE")
HOOK(NEW_CORE, "_ZN2ov4CoreC1ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE")
HOOK(NEW_CORE, "_ZN2ov4CoreC1ERKSs")
HOOK(QUERY_STATE, "_ZN2ov12InferRequest11query_stateEv")
HOOK(READ_MODEL,
     "_ZNK2ov4Core10read_modelERKNSt10filesystem7__cxx114pathES5_RKSt3mapINSt7__cxx1112basic_stringIcSt11char_traits"
     "IcESaIcEEENS_3AnyESt4lessISC_ESaISt4pairIKSC_SD_EEE")
HOOK(READ_MODEL, "_ZNK2ov4Core10read_modelERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEES8_")
HOOK(READ_MODEL,
     "_ZNK2ov4Core10read_modelERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEES8_RKSt3mapIS6_NS_3AnyESt4lessI"
     "S6_ESaISt4pairIS7_SA_EEE")
HOOK(READ_MODEL, "_ZNK2ov4Core10read_modelERKSsS2_")
HOOK(READ_MODEL, "_ZNK2ov4Core10read_modelERKSsS2_RKSt3mapISsNS_3AnyESt4lessISsESaISt4pairIS1_S4_EEE")
HOOK(READ_WIDE_MODEL, "_ZNK2ov4Core10read_modelERKNSt7__cxx1112basic_stringIwSt11char_traitsIwESaIwEEES8_")
HOOK(READ_WIDE_MODEL,
     "_ZNK2ov4Core10read_modelERKNSt7__cxx1112basic_stringIwSt11char_traitsIwESaIwEEES8_RKSt3mapINS2_IcS3_IcESaIcEEEN"
     "S_3AnyESt4lessISC_ESaISt4pairIKSC_SD_EEE")
HOOK(READ_WIDE_MODEL, "_ZNK2ov4Core10read_modelERKSbIwSt11char_traitsIwESaIwEES6_")
HOOK(READ_WIDE_MODEL,
     "_ZNK2ov4Core10read_modelERKSbIwSt11char_traitsIwESaIwEES6_RKSt3mapISsNS_3AnyESt4lessISsESaISt4pairIKSsS8_EEE")
HOOK(RESET_STATE, "_ZN2ov12InferRequest11reset_stateEv")
HOOK(RESET_VARIABLE, "_ZN2ov13VariableState5resetEv")
HOOK(SET_BATCH, "_ZN2ov12InferRequest11set_tensorsERKNS_6OutputIKNS_4NodeEEERKSt6vectorINS_6TensorESaIS8_EE")
HOOK(SET_CALLBACK, "_ZN2ov12InferRequest12set_callbackESt8functionIFvNSt15__exception_ptr13exception_ptrEEE")
HOOK(SET_ONLY_TENSOR, "_ZN2ov12InferRequest16set_input_tensorERKNS_6TensorE")
HOOK(SET_PROPERTY,
     "_ZN2ov4Core12set_propertyERKSt3mapINSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEENS_3AnyESt4lessIS7_ESaI"
     "St4pairIKS7_S8_EEE")
HOOK(SET_PROPERTY, "_ZN2ov4Core12set_propertyERKSt3mapISsNS_3AnyESt4lessISsESaISt4pairIKSsS2_EEE")
HOOK(SET_PROPERTY_OF,
     "_ZN2ov4Core12set_propertyERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEERKSt3mapIS6_NS_3AnyESt4lessIS6"
     "_ESaISt4pairIS7_SA_EEE")
HOOK(SET_PROPERTY_OF, "_ZN2ov4Core12set_propertyERKSsRKSt3mapISsNS_3AnyESt4lessISsESaISt4pairIS1_S4_EEE")
HOOK(SET_STATE, "_ZN2ov13VariableState9set_stateERKNS_6TensorE")
HOOK(SET_TENSOR, "_ZN2ov12InferRequest10set_tensorERKNS_6OutputIKNS_4NodeEEERKNS_6TensorE")
HOOK(SET_TENSOR, "_ZN2ov12InferRequest10set_tensorERKNS_6OutputINS_4NodeEEERKNS_6TensorE")
HOOK(SET_TENSOR, "_ZN2ov12InferRequest10set_tensorERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEERKNS_6TensorE")
HOOK(SET_TENSOR, "_ZN2ov12InferRequest10set_tensorERKSsRKNS_6TensorE")
HOOK(SET_TENSOR, "_ZN2ov12InferRequest16set_input_tensorEmRKNS_6TensorE")
HOOK(START_ASYNC, "_ZN2ov12InferRequest11start_asyncEv")
HOOK(WAIT, "_ZN2ov12InferRequest4waitEv")
HOOK(WAIT_FOR, "_ZN2ov12InferRequest8wait_forENSt6chrono8durationIlSt5ratioILl1ELl1000EEEE")
